"""Where things lie: coordinates, the grid of blocks, and neighbours."""
