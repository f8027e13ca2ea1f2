# Eq. 5 without its KL term.
train:
  lambda_kl: 0
