# The generator without cross-attention, for the misfit and misfit_paper recipes.
train:
  attention: false
