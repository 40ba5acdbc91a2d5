"""What `hack/chaos` runs: seeded faults against pods that read and write without pause."""
