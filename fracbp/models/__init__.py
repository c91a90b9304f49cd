"""The networks that fracbp trains: MLPs in closed form, and any `torch.nn.Module`."""
