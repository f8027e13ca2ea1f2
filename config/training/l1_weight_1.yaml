# Eq. 5 with the L1 term weighted 1 instead of 100.
train:
  lambda_l1: 1
