"""The constants of the time and memory models. docs/constants.md gives the source of each.

A preset sets those of its hardware and a framework those of its software. A topology file may override any under
`tuning:`.
"""

from msgspec import Struct


class Tuning(Struct, frozen=True):
    """Of the hardware."""

    matmul_efficiency: float = 0.65  # of peak: what large products sustain over a whole step
    attention_efficiency: float = 0.75  # of that sustained rate, for fused attention
    memory_efficiency: float = 0.75  # of memory bandwidth
    memory_overlap: float = 0.4  # how much of the shorter of a kernel's arithmetic and traffic the longer hides
    kernel_seconds: float = 10e-6  # to start a kernel and drain its last wave
    float8_speed: float = 1.0  # the share of their peak that 8-bit products sustain, over that of 16-bit ones
    float8_launches: float = 1.0  # the host's time for an 8-bit product with its casts and scales, over a plain one's
    wave_elements: float = 0.0  # outputs that a product could have made on the cores that its last wave leaves idle
    attention_wave_rows: float = 0.0  # the same for attention, in queries times heads
    attention_ramp_keys: float = 0.0  # what a query pays besides its keys: masked tiles, starting and finishing
    softmax_width: float = 0.0  # features of a head that take as long as the softmax does; heads of 128 are the norm
    expert_efficiency: float = 1.0  # of a plain product's rate, for one grouped over experts
    decode_efficiency: float = 0.75  # of memory bandwidth, for attention that reads a cache
    decode_wave_bytes: float = 0.0  # of cache for each key, that idle cores could have read
    decode_seconds: float = 10e-6  # to start that kernel and join its parts
    decode_ramp_keys: float = 0.0  # what each sequence then pays besides its keys

    link_efficiency: float = 0.8  # of the innermost level's bandwidth, for a large message
    pair_efficiency: float = 1.0  # of that rate, for a group of two; the loss falls as the square of the group
    fill_share: float = 1.0  # of the root of latency times wire time: filling and draining the pipeline of chunks
    collective_seconds: float = 0.0  # for the host to start a collective, where a level's latency leaves that out
    network_efficiency: float = 0.92  # the same for every other level
    network_post_seconds: float = 0.0  # the host's, for each step of a collective across nodes, past its latency
    hop_latency: float = 0.2  # of a level's latency, for each step of a ring
    switch_reduction: float = 0.0  # of the innermost bandwidth, for an AllReduce in the switch; 0 if there is none
    direct_links: bool = False  # the innermost level has one link to each peer, so a smaller group gets less
    torus_axes: int = 1  # of the innermost level; a ring runs along each in turn

    usable_memory: float = 0.9  # the share that tensors can fill; the rest goes to fragmentation and the runtime


class StackTuning(Struct, frozen=True):
    """Of the software. The defaults describe a well-tuned stack."""

    bucket_bytes: float = 5e8  # the most that fused parameters send in one collective
    activation_overlap: float = 0.25  # the share of gathers and reductions of activations hidden behind compute
    parameter_overlap: float = 0.9  # the same for what can be sent ahead: parameters, gradients, second gathers
    pipeline_overlap: float = 0.5  # the share of sends between stages hidden behind compute
    gradient_bytes: float = 4  # per element: gradients accumulate in float32
    optimizer_bytes: float = 8  # per element: Adam's two moments
    fused_gates: bool = True  # an activation that only feeds elementwise arithmetic is computed again, not saved
    balances_stages: bool = False  # a given recipe's stages are cut by their time, not into equal numbers of layers

    pipelined_overlap: float = 0.0  # of what `activation_overlap` leaves, hidden behind the products under `tp_overlap`
    operator_seconds: float = 0.0  # the host's, to launch an operator's forward; backward takes twice that
    host_power: float = 4.0  # a pass takes this root of the sum of this power of the host's and the device's times
    expert_seconds: float = 0.0  # the host's, for each expert of a grouped product
    routing_seconds: float = 0.0  # the device idles at a dispatch or combine, while the host reads and sorts the counts
    routing_passes: float = 1.0  # how often those, and the kernels between, move their tensors through memory
    expert_bias_passes: float = 1.0  # the same for adding the experts' biases
    elementwise_passes: float = 1.0  # the same for the tensors of every other operator without products
    optimizer_passes: float = 1.0  # the same for the optimizer's state
    cast_bytes: float = 4.0  # moved for each element cast to 8 bits: it is read, and written in both orders
    routing_imbalance: float = 0.0  # the layers' worth of extra tokens that a device with one expert gets at worst
    attention_speed: float = 1.0  # of its kernel, relative to the device's best
