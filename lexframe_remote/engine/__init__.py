"""The code that runs beside the model, on this machine or on an NDIF server.

It travels to the server as source, so it imports only torch and math, takes and returns only
tensors and built-in containers, and uses no decorators, dataclasses or bare ``super()``.
It never touches a weight that may be absent: it calls the model's modules.

A layer's *mixer* is the one place where positions meet: attention, a delta rule or a scan. ``x`` is
a state, ``y`` the mixer's input and ``a`` its output. ``own`` is a row's own key and value, or
whatever its mixer takes in their place. Axis names, used in every shape comment:

    S  starting layers      B  sequences      T  positions      N  packed rows
    d  residual width       H  query heads    K  key heads      D  head width
    V  vocabulary           C  cotangents
"""
