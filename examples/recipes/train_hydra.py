"""Takes its settings from config.yaml, and from Hydra's overrides."""

import logging

import hydra
from model import build, take_step

import rankwise


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    ctx = rankwise.init()
    model, optimizer = build(ctx, config.lr)
    state = rankwise.keep(model=model, optimizer=optimizer)
    logging.info("starting at step %d with lr %s", state.step, config.lr)
    for _ in range(state.step, config.steps):
        take_step(ctx, model, optimizer)
        state.commit()


if __name__ == "__main__":
    main()
