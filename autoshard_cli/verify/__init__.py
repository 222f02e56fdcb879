"""Run a plan on simulated devices and compare it with one device."""
