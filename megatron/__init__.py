# NVIDIA's megatron-core installs into the same namespace.
__path__ = __import__("pkgutil").extend_path(__path__, __name__)
