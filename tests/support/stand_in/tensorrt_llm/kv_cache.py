"""The library's KV cache under its default policy, GUARANTEED_NO_EVICT."""


class KvCache:
    def __init__(self, config, model_config):
        self._free = config.max_tokens or 10**6
        self._size = config.tokens_per_block
        # For some kinds of model it turns reuse off, with only a warning.
        self._reuses = config.enable_block_reuse and model_config.model_type != "mamba"
        self._blocks = set()

    def reserve(self, request):
        """A request is admitted only with room for all that it may generate."""
        request.reserved = len(request.prompt) + request.params.max_tokens
        if fits := request.reserved <= self._free:
            self._free -= request.reserved
        return fits

    def reused(self, request):
        return len(self._blocks_of(request) & self._blocks) * self._size

    def release(self, request):
        self._free += request.reserved
        if self._reuses:
            self._blocks |= self._blocks_of(request)

    def _blocks_of(self, request):
        ends = range(self._size, len(request.ids), self._size)
        return {(request.salt, *request.ids[:end]) for end in ends}
