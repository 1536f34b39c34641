"""Scripts for nnU-Net's interpreter. They import nothing from segbridge."""
