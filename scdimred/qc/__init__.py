"""Quality control: telling cells from empty droplets, damaged cells and doublets."""
