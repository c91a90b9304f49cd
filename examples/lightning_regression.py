"""`CaputoAdam` in a Lightning module: python examples/lightning_regression.py"""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fracbp.optim import CaputoAdam


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.network(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return CaputoAdam(self.parameters(), lr=0.02, alpha=0.9, terminal="previous")


def create_sine_loader() -> DataLoader[tuple[Tensor, ...]]:
    inputs = torch.linspace(-3, 3, 256)[:, None]
    return DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=32, shuffle=True)


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=20, default_root_dir="outputs")
    trainer.fit(Regressor(), create_sine_loader())
    print(f"loss {trainer.callback_metrics['loss']:.4f}")
