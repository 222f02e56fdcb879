# Options for --config, under the flags' names. A flag on the command line wins.
devices: 64
topology: h100-sxm
memory: 72 GiB
dim: {batch: 128}
zero: auto
recompute: selective
