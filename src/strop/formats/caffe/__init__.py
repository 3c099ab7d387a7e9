"""Caffe networks: a prototxt, with the weights in a caffemodel."""
