# @package _global_
# What a practitioner would run: ReLU units, cross-entropy for classes, a short warm-up and a cosine decay.
# Those are the defaults in config.yaml and train/default.yaml, so this file changes nothing.
{}
