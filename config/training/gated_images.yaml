# The authors' own code: the attention maps multiply the input images, and there is no upsampling CNN.
train:
  gated_input: images
