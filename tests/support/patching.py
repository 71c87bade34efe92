"""Helpers that inject a fault into a real worker's methods."""

import functools


def replaces(owner, name):
    """Replace a method with the decorated function, whose first argument is the original."""
    original = getattr(owner, name)

    def install(function):
        def method(*args, **keywords):
            return function(original, *args, **keywords)

        setattr(owner, name, functools.wraps(original)(method))

    return install


def after(owner, name, action):
    @replaces(owner, name)
    def _(original, self, *args, **keywords):
        result = original(self, *args, **keywords)
        action(self)
        return result


def before(owner, name, action):
    @replaces(owner, name)
    def _(original, self, *args, **keywords):
        action(self)
        return original(self, *args, **keywords)
