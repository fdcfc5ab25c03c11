# The default lottery with three seeds, for bands around its curves.
params:
  +exp: lottery
  seed: 0,1,2
