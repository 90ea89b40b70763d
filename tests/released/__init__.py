"""What released binaries wrote, and the scripts that record it."""
