"""What the machine offers to run tasks on."""
