"""One checkpoint format for every layout: a manifest, and the slices that each rank held."""
