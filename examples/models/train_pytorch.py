"""Trains a small neural network with PyTorch, and writes model.onnx."""

import torch
import tumours

torch.manual_seed(0)
rows, classes = map(torch.from_numpy, tumours.load())
network = torch.nn.Sequential(
    torch.nn.BatchNorm1d(rows.shape[1]),
    torch.nn.Linear(rows.shape[1], 64),
    torch.nn.ReLU(),
    torch.nn.Linear(64, 2),
)
optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
for _ in range(100):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(network(rows), classes).backward()
    optimiser.step()

model = torch.nn.Sequential(network, torch.nn.Softmax(dim=1)).eval()
torch.onnx.export(model, (rows[:1],), "model.onnx", external_data=False, verbose=False)

tumours.save(rows.numpy(), model(rows).detach().numpy())
