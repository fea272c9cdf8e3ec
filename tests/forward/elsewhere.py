"""Apart from the helpers, since ranks import it to unpickle a side."""


class Elsewhere:
    """A store that can only be read, and whose URL leads nowhere."""

    url = "nowhere://checkpoint"

    def __init__(self, store):
        self.files, self.get, self.read, self.read_into = store.files, store.get, store.read, store.read_into
        self.name, self.remote, self.stopping = store.name, store.remote, store.stopping
