"""What both formats lower through: constructors that simplify, fold and fuse as they build."""
