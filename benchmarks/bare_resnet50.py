"""A tuned ResNet-50 training loop with nothing around it: the yardstick for the built-in workload."""

import argparse
import json
import time

import torch
import torchvision

MIXED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="bf16", choices=["fp32", "tf32", *MIXED_TYPES])
    parser.add_argument("--layout", default="channels_last", choices=["channels_last", "contiguous_format"])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--warmup-steps", type=int, default=5)
    flags = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = flags.precision == "tf32"
    layout, mixed_type = getattr(torch, flags.layout), MIXED_TYPES.get(flags.precision)
    model = torchvision.models.resnet50().to("cuda", memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    # A low first scale, so that no step overflows and is skipped.
    scaler = torch.GradScaler("cuda", init_scale=128, enabled=flags.precision == "fp16")
    images = torch.randn(flags.batch_size, 3, 224, 224, device="cuda").contiguous(memory_format=layout)
    labels = torch.randint(1000, (flags.batch_size,), device="cuda")

    def train(steps: int) -> None:
        for _ in range(steps):
            with torch.autocast("cuda", mixed_type, enabled=mixed_type is not None):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    train(flags.warmup_steps)
    start_s = time.monotonic()
    train(flags.steps)
    print(json.dumps({"throughput": flags.batch_size * flags.steps / (time.monotonic() - start_s)}))


if __name__ == "__main__":
    main()
