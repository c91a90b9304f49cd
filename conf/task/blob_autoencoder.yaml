# @package _global_
# A dense autoencoder of images of Gaussian blobs.
defaults:
  - custom
  - override /search: none
  - _self_

task:
  _target_: fracbp.tasks.blob_autoencoder.create_task
