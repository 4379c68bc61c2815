"""The built-in routers, beside `softmax`, which is their base class."""
