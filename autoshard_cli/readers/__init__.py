"""Files in, graphs and topologies out."""
