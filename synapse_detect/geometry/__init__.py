"""Where things lie: coordinates, the grid of blocks, neighbours, and areas."""
