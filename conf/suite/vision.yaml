# @package _global_
# Four image classification tasks, for a GPU. See docs/tasks.md.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task: mnist_lenet,fashion_mnist_2c2d,cifar10_resnet20,cifar100_resnet
