from plait.streams.concat import concat, register_concat

__all__ = ["concat", "register_concat"]
