"""The gate: checks each required CSI driver, registers some, and holds or lifts the taint."""
