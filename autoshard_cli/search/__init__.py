"""Choose a placement for every operator."""
