"""Tasks that tell whether a model uses its context, by the method of RULER (Hsieh et al. 2024), in our own words."""
