cublas = None


class Device:
    def __init__(self, device=None):
        self.id = int(device or 0)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False

    def synchronize(self):
        from cupy._array import counts

        counts["syncs"] += 1

    def use(self):
        pass


class Event:
    pass


class Stream:
    pass
