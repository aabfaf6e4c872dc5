"""Trains a small model with fuser as the backend of torch.compile."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
options = {} if device == "cuda" else {"device": "sim"}

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32), torch.nn.Linear(32, 1)
).to(device)
compiled = torch.compile(model, backend="fuser", options=options)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

x = torch.randn(64, 16, device=device)
losses = []
for _ in range(10):
    loss = (compiled(x) - x[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
assert losses[-1] < losses[0]
