"""Watching a block from outside."""


def after_each_call(block, hook):
    """As a forward hook, but that would see H3's text and sound joined."""

    class Hooked(type(block)):
        def __call__(self, *arguments):
            output = super().__call__(*arguments)
            return hook(self, arguments, output) or output

    block.__class__ = Hooked
