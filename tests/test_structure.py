"""import-linter holds the order of the layers. These are the rules that it cannot see."""

import mm


def test_using_a_config_leaves_it_as_it_was(job):
    config = mm.load_config(job, "train.steps=1")
    before = config.as_tree()
    mm.train(config)
    mm.SoRAModel(config)
    assert config.as_tree() == before and config.train.precision is None
