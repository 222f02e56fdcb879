# The options that every command in the Makefile shares.
devices: 8
topology: h100-sxm
memory: 72 GiB
