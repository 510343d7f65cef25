import os

import torch

# Without a GPU, Triton's interpreter runs the CUDA bodies. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
