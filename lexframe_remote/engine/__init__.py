"""The code that runs beside the model, on this machine or on an NDIF server.

It travels to the server as source, so it imports only torch and math, takes and returns only
tensors and built-in containers, and uses no decorators, dataclasses or bare ``super()``.
It never touches a weight that may be absent: it calls the model's modules.

Axis names, used in every shape comment:

    S  starting layers      B  sequences      T  positions      N  packed rows
    d  residual width       H  query heads    K  key heads      D  head width
    V  vocabulary           C  cotangents
"""
