"""What a setting is called on each real server. `deploy` prints a launch command from these declarations."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr

from fleetfit.errors import InputError
from fleetfit.limits import MAX_BLOCK_SIZE, MAX_REPLICAS, MAX_REQUEST_TOKENS, MAX_REQUESTS
from fleetfit.scenario.parsing import (
    ROUTERS,
    SCHEDULERS,
    check_encoding,
    check_time_zone,
    one_of_or_own,
    parse_column,
    parse_failure,
    parse_filter,
    parse_host_link,
    parse_hourly_rates,
    parse_lengths,
    parse_limit,
    parse_link,
    parse_moment,
    parse_quanta,
    parse_scaling_target,
    parse_schedule,
    parse_score_weights,
    parse_step_time,
    parse_swap_space,
    parse_tenant_weights,
    parse_think_time,
    split_user_policy,
)
from fleetfit.units import NS_PER_S, parse_duration_ns


class Flag(NamedTuple):
    """A flag, or without dashes an environment variable. A plan for a release before `since` cannot change it."""

    name: str
    since: str = "0.0"
    # For a switch that has no --no- form: the value that it stands for.
    means: bool | None = None


class NoFlag(Enum):
    FACT = "it describes the machine or the model, and the server is not told"
    FIXED = "the server has one behaviour, and a plan for any other is refused"
    RESEARCH = "no release does this, and the plan says so"
    GATEWAY = "it is the job of a gateway before the servers, and the plan says so"


class ServerFlags(NamedTuple):
    vllm: Flag | NoFlag
    sglang: Flag | NoFlag


FACT = ServerFlags(NoFlag.FACT, NoFlag.FACT)
RESEARCH = ServerFlags(NoFlag.RESEARCH, NoFlag.RESEARCH)
GATEWAY = ServerFlags(NoFlag.GATEWAY, NoFlag.GATEWAY)


def about(
    metavar: str,
    text: str,
    *,
    check: Callable[[Any], object] | None = None,
    name: str = "",
    flags: ServerFlags | None = None,
) -> Meta:
    """Document a field. `check` raises on a bad value; `name` is the flag, where it is not the field's.

    Each setting of the hardware, the server and admission gives `flags`: what it is on the real servers.
    """
    return Meta(description=text, extra={"metavar": metavar, "check": check, "name": name, "flags": flags})


def between(low: float, high: float) -> Callable[[float], None]:
    def check(value: float) -> None:
        if not low <= value <= high:
            raise InputError(f"{value:,} is out of range. Use {low:,} to {high:,}.")

    return check


def each(parse: Callable[[str], object]) -> Callable[[Iterable[str]], object]:
    return lambda texts: [parse(text) for text in texts]


def positive_duration(text: str) -> None:
    if parse_duration_ns(text) == 0:
        raise InputError(f"{text!r} is no time at all. Use a duration above zero, such as 5m.")


REPLICAS = between(1, MAX_REPLICAS)
TENSOR_PARALLEL = between(1, 64)
TOKENS = between(1, 10**12)
FACTOR = between(0.001, 10_000)


MAX_TURNS = 1_000
MAX_SYSTEM_PROMPTS = 1_000_000
THINK_TIME_REMEDY = "Add the pause between requests, such as --think-time 10s..60s, or --think-time 0s for none."
NO_THINKING_NOTE = "The users have no think time, which is taken as 0s: they never pause. Give --think-time if they do."


def _check_turns(text: str) -> None:
    if parse_lengths(text)[-1].high > MAX_TURNS:
        raise InputError(f"{text!r} is too many turns. Use at most {MAX_TURNS:,}.")


Turns = Annotated[
    str | None,
    about("LENGTHS", "Turns in a session, such as 3..8. --rate and --count then count sessions.", check=_check_turns),
]
ThinkTime = Annotated[
    str | None,
    about("TIME", "Time from a turn's end until the next: 5s or 2s..20s. --users needs it.", check=parse_think_time),
]
FanOut = Annotated[int | None, about("N", "Parallel calls in every second turn.", check=between(1, 100))]
SystemPromptTokens = Annotated[
    int | None, about("N", "Shared tokens before every prompt.", check=between(0, MAX_REQUEST_TOKENS))
]
SystemPrompts = Annotated[
    int | None,
    about("N", "How many different system prompts there are. Default: 1.", check=between(1, MAX_SYSTEM_PROMPTS)),
]


TimeUnit = Literal["s", "ms", "us", "ns", "m", "h", "d"]
DateOrder = Literal["dmy", "mdy", "ymd"]


class TraceReading(Struct, frozen=True, kw_only=True):
    """The part of a workload that decides what is read. Two workloads that agree on it share one trace."""

    # Several paths stand one a line.
    trace: Annotated[
        str | None,
        about("TRACE", "A traffic log in CSV, JSON, Parquet or xlsx: files, a folder, or - for standard input."),
    ] = None
    count: Annotated[int | None, about("N", "Stop after this many requests.", check=between(1, MAX_REQUESTS))] = None
    duration: Annotated[str | None, about("TIME", "Stop arrivals after this long.", check=positive_duration)] = None

    column: Annotated[
        tuple[str, ...],
        about(
            "FIELD=COLUMN",
            "Where a field is, as in prompt_tokens=usage.input. A+B adds columns; FIELD= ignores one. Repeatable.",
            check=each(parse_column),
        ),
    ] = ()
    time_unit: Annotated[TimeUnit | None, about("UNIT", "The unit of arrival times that are numbers.")] = None
    date_order: Annotated[DateOrder | None, about("ORDER", "How to read a date such as 01/02/2024.")] = None
    time_zone: Annotated[
        str | None, about("ZONE", "The zone of dates that state none, such as Europe/Berlin.", check=check_time_zone)
    ] = None
    decimal_mark: Annotated[
        Literal["point", "comma"] | None, about("MARK", "How to read a number such as 1,250 or 1.250.")
    ] = None
    encoding: Annotated[
        str | None,
        about("NAME", "The text encoding, if not UTF-8, UTF-16 or Windows-1252.", check=check_encoding),
    ] = None
    sheet: Annotated[str | None, about("NAME", "The sheet of a workbook.")] = None
    hash_block_tokens: Annotated[
        int | None, about("N", "The tokens that each of hash_ids stands for.", check=between(1, MAX_REQUEST_TOKENS))
    ] = None
    skip_bad_rows: Annotated[bool, about("", "Count rows that cannot be read, and go on.")] = False
    row_per_request: Annotated[
        bool, about("", "Take each row as one request, though the table looks like one of rates or totals.")
    ] = False
    plain_text: Annotated[
        bool, about("", "Take requests with images, audio, video or LoRA adapters as plain text on the base model.")
    ] = False

    filter: Annotated[
        tuple[str, ...],
        about(
            "COLUMN=VALUE",
            "Keep the rows with this model, tenant or value of any column; != drops them. Repeatable.",
            check=each(parse_filter),
        ),
    ] = ()
    all_models: Annotated[bool, about("", "Replay the requests of every model in the log as one workload.")] = False
    since: Annotated[
        str | None,
        about("TIME", "Keep arrivals from this date and time, or this long after the first.", check=parse_moment),
    ] = None
    until: Annotated[
        str | None, about("TIME", "Keep arrivals before this, written the same way.", check=parse_moment)
    ] = None
    busiest: Annotated[
        str | None,
        about("TIME", "Keep the stretch of this length with most requests, as in 1h.", check=positive_duration),
    ] = None
    spread: Annotated[
        str | None,
        about(
            "TIME",
            "Spread each arrival over this long; 0s for none. Default: the step that the log's times are rounded to.",
            check=parse_duration_ns,
        ),
    ] = None
    arrival_rate: Annotated[
        float | None,
        about("R", "Poisson arrivals a second, for a file that has only lengths.", check=between(1e-4, 10**7)),
    ] = None
    arrival_seed: Annotated[int, about("N", "Seed of --spread and --arrival-rate.", check=between(0, 2**63 - 1))] = 0


# The settings that mean nothing without a file.
FILE_SETTINGS = tuple(name for name in TraceReading.__struct_fields__ if name not in ("trace", "count", "duration"))
# Those that also apply to a table of measurements.
TABLE_SETTINGS = (
    *("time_unit", "date_order", "time_zone", "decimal_mark", "encoding", "sheet"),
    *("row_per_request", "plain_text"),
)


class RequestClass(Struct, frozen=True, kw_only=True):
    """One named kind of synthetic request."""

    share: Annotated[float, about("W", "Weight among the classes.", check=between(0, 10**9))] = 1.0
    prompt_tokens: Annotated[
        str | None, about("LENGTHS", "Prompt lengths. Default: the workload's.", check=parse_lengths)
    ] = None
    output_tokens: Annotated[
        str | None, about("LENGTHS", "Output lengths. Default: the workload's.", check=parse_lengths)
    ] = None
    priority: Annotated[int, about("N", "Smaller is more urgent.", check=between(-(10**9), 10**9))] = 0
    tenant: Annotated[str | None, about("NAME", "Who sends these requests.")] = None
    turns: Turns = None
    think_time: ThinkTime = None
    fan_out: FanOut = None
    system_prompt_tokens: SystemPromptTokens = None
    system_prompts: SystemPrompts = None


class Workload(TraceReading, frozen=True, kw_only=True):
    """The traffic: a recorded trace, or a synthetic one."""

    rate: Annotated[
        float | None,
        about("R", "Requests a second. Alone, it asks for the steady state.", check=between(1e-4, 10**7)),
    ] = None
    hourly_rates: Annotated[
        str | None,
        about(
            "RATES",
            "Requests a second in each hour, such as 2,1.5,8. --rate then sets their mean.",
            check=parse_hourly_rates,
        ),
    ] = None
    arrival: Annotated[
        Literal["poisson", "constant", "gamma"], about("", "How the gaps between arrivals are drawn.")
    ] = "poisson"
    burstiness: Annotated[
        float | None,
        about(
            "SHAPE",
            "Shape of gamma gaps, as in `vllm bench serve`: 1 is Poisson, less is burstier. Default: 0.25.",
            check=between(0.001, 10**6),
        ),
    ] = None
    concurrency: Annotated[
        int | None,
        about(
            "N",
            "Clients that each send again at once. With a trace or a rate: a limit on requests in flight.",
            check=between(1, 10**6),
        ),
    ] = None
    prompt_tokens: Annotated[
        str | None,
        about("LENGTHS", "Prompt lengths: 512, 100..500 or 512:0.9,2048:0.1. Default: 512.", check=parse_lengths),
    ] = None
    output_tokens: Annotated[
        str | None,
        about("LENGTHS", "Output lengths, written the same way. Default: 128.", check=parse_lengths),
    ] = None
    long_fraction: Annotated[
        float | None,
        about("F", "Share of the longest prompt length; the others keep their ratio.", check=between(0, 1)),
    ] = None
    turns: Turns = None
    think_time: ThinkTime = None
    fan_out: FanOut = None
    system_prompt_tokens: SystemPromptTokens = None
    system_prompts: SystemPrompts = None
    users: Annotated[
        int | None,
        about("N", "Users who each run one session after another, in place of arrival times.", check=between(1, 10**6)),
    ] = None
    prefix_source: Annotated[
        Literal["hashes", "cached-tokens", "sessions", "none"] | None,
        about("", "What says which prefixes are shared. Default: the first that the traffic has."),
    ] = None
    prefix_hit_rate: Annotated[
        float | None, about("F", "Assume that this share of every prompt is cached.", check=between(0, 1))
    ] = None
    timeout: Annotated[
        str | None, about("TIME", "Clients give up an attempt after this long.", check=positive_duration)
    ] = None
    retries: Annotated[int, about("N", "Further attempts after a timeout or a rejection.", check=between(0, 20))] = 0
    retry_backoff: Annotated[
        str, about("TIME", "The wait before the first retry. It doubles.", check=positive_duration)
    ] = "1s"
    one_off: Annotated[
        bool, about("", "The traffic is a batch that ends, and no sample of a lasting load. Only its limits count.")
    ] = False
    load_scale: Annotated[float, about("X", "Multiply the traffic, keeping its duration and shape.", check=FACTOR)] = (
        1.0
    )
    load_scale_window: Annotated[
        str | None,
        about(
            "TIME",
            "Move added copies within a window this wide, which smooths shorter bursts. Default: keep every burst.",
            check=positive_duration,
        ),
    ] = None
    time_scale: Annotated[float, about("X", "Compress time: 2 plays twice as fast.", check=FACTOR)] = 1.0
    warmup: Annotated[
        str | None,
        about(
            "TIME",
            "Leave out requests that arrive this early. Default: none, or a tenth of a steady-state run.",
            check=parse_duration_ns,
        ),
    ] = None
    max_requests: Annotated[
        int, about("N", "Where a steady-state run stops sampling.", check=between(2_000, MAX_REQUESTS))
    ] = 5_000_000
    seed: Annotated[int, about("N", "Seed of every random draw.", check=between(0, 2**63 - 1))] = 0
    seeds: Annotated[
        int,
        about("N", "Repeat with this many seeds, counting up from --seed.", check=between(1, 1_000)),
    ] = 1
    exact_shares: Annotated[
        bool, about("", "In a finite run, give each class exactly its share of the requests, in random order.")
    ] = False
    classes: dict[str, RequestClass] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.hourly_rates is not None:
            rates = parse_hourly_rates(self.hourly_rates)
            force_setattr(self, "rate", self.rate or sum(rates) / len(rates))
            force_setattr(self, "duration", self.duration or (None if self.count else f"{len(rates)}h"))


class Hardware(Struct, frozen=True, kw_only=True):
    """What a step costs: a model on GPUs, or a formula."""

    model: Annotated[
        str | None,
        about(
            "MODEL",
            "A catalogue name, a config.json or its folder, or a Hugging Face id.",
            flags=ServerFlags(Flag("--model"), Flag("--model-path")),
        ),
    ] = None
    gpu: Annotated[
        str | None, about("GPU", "GPU type, such as h100. `plan` takes a list, or tries all.", flags=FACT)
    ] = None
    tp: Annotated[
        int | None,
        about(
            "N",
            "GPUs a replica (tensor parallelism).",
            check=TENSOR_PARALLEL,
            flags=ServerFlags(Flag("--tensor-parallel-size"), Flag("--tp-size")),
        ),
    ] = None
    quantization: Annotated[
        str | None,
        about(
            "KIND",
            "Weight format: bf16, fp8, int8, int4 (awq, gptq), fp4 or mxfp4. Default: the model's.",
            flags=ServerFlags(Flag("--quantization"), Flag("--quantization")),
        ),
    ] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"] | None,
        about(
            "",
            "Format of activations and unquantised weights, as in vLLM. The 16-bit ones cost the same.",
            flags=ServerFlags(Flag("--dtype"), Flag("--dtype")),
        ),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        about("", "Format of the KV cache.", flags=ServerFlags(Flag("--kv-cache-dtype"), Flag("--kv-cache-dtype"))),
    ] = "auto"
    enable_expert_parallel: Annotated[
        bool | None,
        about(
            "",
            "Each GPU holds some experts whole, in place of a slice of each. Default: off.",
            flags=ServerFlags(Flag("--enable-expert-parallel"), Flag("--ep-size")),
        ),
    ] = None
    profile: Annotated[
        str | None,
        about("FILE", "Step costs that `calibrate` fitted. It also fills the settings that it measured.", flags=FACT),
    ] = None
    front_end: Annotated[
        str | None,
        about(
            "TIME",
            "HTTP and tokenising before a request reaches the router; 0ms for times taken inside the engine. "
            "Default: an estimate that grows with the prompt, or none under --step-time.",
            check=parse_duration_ns,
            flags=FACT,
        ),
    ] = None
    gpu_price: Annotated[
        float | None,
        about(
            "USD", "Price of one GPU for an hour. Default: an indicative one.", check=between(1e-4, 10**6), flags=FACT
        ),
    ] = None
    step_time: Annotated[
        str | None,
        about(
            "FORMULA",
            "An ideal server in place of model and GPU: 10ms, or a sum of base, prefill_base, decode_base, "
            "prefill_token, decode_token and context_token, as in prefill_token=0.08ms,decode_base=0.1ms.",
            check=parse_step_time,
            flags=FACT,
        ),
    ] = None
    kv_bytes_per_token: Annotated[
        int | None,
        about(
            "N",
            "KV bytes a token, for links under --step-time. Default: the model's.",
            check=between(1, 10**8),
            flags=FACT,
        ),
    ] = None


class Fleet(Struct, frozen=True, kw_only=True):
    """How many replicas there are, and how requests reach them."""

    replicas: Annotated[int | None, about("N", "Replicas that both prefill and decode.", check=REPLICAS)] = None
    prefill: Annotated[int | None, about("P", "Replicas in the prefill pool.", check=REPLICAS)] = None
    decode: Annotated[int | None, about("D", "Replicas in the decode pool.", check=REPLICAS)] = None
    prefill_tp: Annotated[int | None, about("N", "--tp of the prefill pool.", check=TENSOR_PARALLEL)] = None
    decode_tp: Annotated[int | None, about("N", "--tp of the decode pool.", check=TENSOR_PARALLEL)] = None
    prefill_gpu: Annotated[str | None, about("GPU", "--gpu of the prefill pool.")] = None
    decode_gpu: Annotated[str | None, about("GPU", "--gpu of the decode pool.")] = None
    layout: Annotated[Literal["colocated", "split"] | None, about("", "Keep to one layout.")] = None
    router: Annotated[
        str | None,
        about(
            "NAME",
            f"How a pool picks a replica: {', '.join(ROUTERS)} or FILE.py:CLASS. "
            "Default: least-loaded; with shared prefixes, `plan` tries kv-aware too.",
            check=one_of_or_own(ROUTERS),
        ),
    ] = None
    decode_router: Annotated[
        str | None, about("NAME", "--router of the decode pool.", check=one_of_or_own(ROUTERS))
    ] = None
    router_refresh: Annotated[
        str | None, about("TIME", "Routers see loads only this often. Default: always.", check=positive_duration)
    ] = None
    kv_overlap_weight: Annotated[
        float, about("X", "How much kv-aware routing minds prefill work.", check=between(0, 100))
    ] = 1.0
    llm_d_weights: Annotated[
        str, about("P,Q,M", "Weights of prefix, queue and memory under llm-d routing.", check=parse_score_weights)
    ] = "3,2,2"
    kv_transfer: Annotated[
        str | None,
        about(
            "LINK",
            "Each replica's link for KV from prefill to decode: 50ms, 64GB/s or 2ms+64GB/s. "
            "Default: 50GB/s, or instant under --step-time.",
            check=parse_link,
        ),
    ] = None
    sample_above: Annotated[
        int,
        about(
            "N",
            "With more requests, `plan` searches on a sample and confirms on them all.",
            check=between(1_000, MAX_REQUESTS),
        ),
    ] = 500_000
    max_gpus: Annotated[int, about("N", "The largest fleet that `plan` tries.", check=REPLICAS)] = 4_096


class Server(Struct, frozen=True, kw_only=True):
    """Settings of each replica, under vLLM's names. What is left open takes the default of --engine."""

    engine: Annotated[
        str | None,
        about("NAME", "The server: vllm-X.Y for any release from 0.9, vllm for the newest, or sglang.", flags=FACT),
    ] = None
    scheduler: Annotated[
        str | None,
        about(
            "NAME",
            f"The order of service: {', '.join(SCHEDULERS)} or FILE.py:CLASS. Default: fcfs.",
            check=one_of_or_own(SCHEDULERS),
            flags=ServerFlags(Flag("--scheduling-policy", since="0.9.2"), Flag("--enable-priority-scheduling")),
        ),
    ] = None
    max_num_seqs: Annotated[
        int | None,
        about(
            "N",
            "Requests in a step.",
            check=between(1, 10**9),
            flags=ServerFlags(Flag("--max-num-seqs"), Flag("--max-running-requests")),
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        int | None,
        about(
            "N",
            "Token budget of a step.",
            check=TOKENS,
            flags=ServerFlags(Flag("--max-num-batched-tokens"), Flag("--chunked-prefill-size")),
        ),
    ] = None
    max_model_len: Annotated[
        int | None,
        about(
            "N",
            "Prompt plus output tokens. Default: the model's limit, or what memory holds.",
            check=TOKENS,
            flags=ServerFlags(Flag("--max-model-len"), Flag("--context-length")),
        ),
    ] = None
    block_size: Annotated[
        int | None,
        about(
            "N",
            "Tokens in a KV block.",
            check=between(1, MAX_BLOCK_SIZE),
            flags=ServerFlags(Flag("--block-size"), Flag("--page-size")),
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float | None,
        about(
            "F",
            "Share of GPU memory that the server takes.",
            check=between(0.01, 1),
            flags=ServerFlags(Flag("--gpu-memory-utilization"), Flag("--mem-fraction-static")),
        ),
    ] = None
    kv_tokens: Annotated[
        int | None,
        about(
            "N",
            "Usable KV tokens a replica, as in the server's start-up log.",
            check=TOKENS,
            flags=ServerFlags(Flag("--kv-cache-memory-bytes"), Flag("--max-total-tokens")),
        ),
    ] = None
    enable_chunked_prefill: Annotated[
        bool | None,
        about(
            "",
            "Split prompts across steps. Default: on.",
            flags=ServerFlags(Flag("--enable-chunked-prefill", since="0.11.1"), Flag("--chunked-prefill-size")),
        ),
    ] = None
    enable_prefix_caching: Annotated[
        bool | None,
        about(
            "",
            "Reuse the KV of shared prefixes, and of preempted requests. Default: on.",
            flags=ServerFlags(Flag("--enable-prefix-caching"), Flag("--disable-radix-cache", means=False)),
        ),
    ] = None
    kv_offloading_size: Annotated[
        str | None,
        about(
            "SIZE",
            "A second prefix cache in host memory, for each replica.",
            check=parse_swap_space,
            flags=ServerFlags(Flag("--kv-offloading-size", since="0.14"), Flag("--hicache-size")),
        ),
    ] = None
    async_scheduling: Annotated[
        bool | None,
        about(
            "",
            "Plan each step while the one before it runs.",
            flags=ServerFlags(
                Flag("--async-scheduling", since="0.10"), Flag("--disable-overlap-schedule", means=False)
            ),
        ),
    ] = None
    scheduler_reserve_full_isl: Annotated[
        bool | None,
        about(
            "",
            "Admit a request only if its whole prompt fits in free memory.",
            flags=ServerFlags(Flag("--scheduler-reserve-full-isl", since="0.19"), NoFlag.FIXED),
        ),
    ] = None
    separate_first_token: Annotated[
        bool | None,
        about("", "The first token takes a decode step of its own, as it does on a decode pool.", flags=RESEARCH),
    ] = None
    prefill_first: Annotated[
        bool | None,
        about(
            "",
            "Decoding waits while there is a prompt to prefill, as in SGLang.",
            flags=ServerFlags(NoFlag.RESEARCH, Flag("--enable-mixed-chunk", means=False)),
        ),
    ] = None
    reserved_output_tokens: Annotated[
        int | None,
        about(
            "N",
            "Output tokens of each running request that admission allows for, as in SGLang.",
            check=between(0, 10**6),
            flags=ServerFlags(NoFlag.RESEARCH, Flag("SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION")),
        ),
    ] = None
    draft_tokens: Annotated[
        int | None,
        about(
            "K",
            "Speculate this many tokens a step.",
            check=between(0, 64),
            flags=ServerFlags(Flag("--speculative-config"), Flag("--speculative-num-steps")),
        ),
    ] = None
    draft_acceptance: Annotated[
        float | None,
        about("F", "The chance that a draft is accepted, if those before it were.", check=between(0, 1), flags=FACT),
    ] = None
    draft_cost: Annotated[
        float | None,
        about(
            "F",
            "The time of a draft token, over that of a lone decode step. Default: 0.05.",
            check=between(0, 1),
            flags=FACT,
        ),
    ] = None
    draft_model: Annotated[
        str | None,
        about(
            "MODEL",
            "The drafter in the launch command. Default: the model's own MTP layers, if it has any.",
            flags=ServerFlags(Flag("--speculative-config"), Flag("--speculative-draft-model-path")),
        ),
    ] = None
    draft_method: Annotated[
        Literal["mtp", "eagle3", "eagle", "draft_model"] | None,
        about(
            "",
            "The kind of drafter. Default: eagle3 or eagle if its name says so.",
            flags=ServerFlags(Flag("--speculative-config"), Flag("--speculative-algorithm")),
        ),
    ] = None
    quantum: Annotated[
        int | None, about("STEPS", "A turn under round-robin. Default: 1.", check=between(1, 10**9), flags=RESEARCH)
    ] = None
    mlfq_quanta: Annotated[
        str | None,
        about("STEPS", "A turn at each level of mlfq. Default: 10,50,inf.", check=parse_quanta, flags=RESEARCH),
    ] = None
    mlfq_skip_join: Annotated[
        bool | None,
        about("", "Enter mlfq at the first level whose turn covers the prefill. Default: off.", flags=RESEARCH),
    ] = None
    mlfq_boost: Annotated[
        str | None,
        about(
            "TIME",
            "Return a request to the top level once it has waited this long.",
            check=positive_duration,
            flags=RESEARCH,
        ),
    ] = None
    preemption_mode: Annotated[
        Literal["recompute", "swap", "fixed-delay"] | None,
        about("", "What becomes of an evicted request's KV. Default: recompute.", flags=RESEARCH),
    ] = None
    swap_space: Annotated[
        str | None,
        about(
            "SIZE", "Host memory for swapping, for each GPU. Default: 64GiB.", check=parse_swap_space, flags=RESEARCH
        ),
    ] = None
    swap_link: Annotated[
        str | None,
        about(
            "LINK",
            "Each GPU's link to the host: pcie4, pcie5 or 25GB/s. Default: the GPU's.",
            check=parse_host_link,
            flags=FACT,
        ),
    ] = None
    swap_watermark: Annotated[
        float | None,
        about(
            "F",
            "Page out paused requests while more than this share of memory is in use. Default: 0.9.",
            check=between(0.01, 1),
            flags=RESEARCH,
        ),
    ] = None
    swap_delay: Annotated[
        str | None,
        about("TIME", "How long a request is away under fixed-delay.", check=positive_duration, flags=RESEARCH),
    ] = None


class Admission(Struct, frozen=True, kw_only=True):
    """The gateway before the router. With nothing set, it lets every request in."""

    max_num_queued_reqs: Annotated[
        int | None,
        about(
            "N",
            "Reject past this many requests a replica, waiting or running.",
            check=between(1, 10**9),
            flags=ServerFlags(Flag("--max-num-queued-reqs", since="0.29"), NoFlag.GATEWAY),
        ),
    ] = None
    max_num_queued_tokens: Annotated[
        int | None,
        about(
            "N",
            "Reject past this many prompt tokens a replica that have no reply yet.",
            check=TOKENS,
            flags=ServerFlags(Flag("--max-num-queued-tokens", since="0.29"), NoFlag.GATEWAY),
        ),
    ] = None
    admit_ttft: Annotated[
        str | None,
        about("TIME", "Reject a request whose predicted TTFT is longer.", check=positive_duration, flags=GATEWAY),
    ] = None
    shed_share: Annotated[
        float | None,
        about(
            "F", "Each step of priority past 0 meets this share of those limits.", check=between(0.01, 1), flags=GATEWAY
        ),
    ] = None
    tenant_rate: Annotated[
        float | None,
        about("R", "Tokens a second that a tenant of weight 1 may use.", check=between(0.001, 10**9), flags=GATEWAY),
    ] = None
    tenant_burst: Annotated[
        str, about("TIME", "How much of that rate a tenant may save up.", check=positive_duration, flags=GATEWAY)
    ] = "10s"
    tenant_weights: Annotated[
        str | None,
        about(
            "WEIGHTS",
            "For --tenant-rate and the fair scheduler: gold=3,free=1. Default: 1 each.",
            check=parse_tenant_weights,
            flags=GATEWAY,
        ),
    ] = None
    policy: Annotated[
        str | None,
        about(
            "FILE.py:CLASS",
            "An admission policy of your own.",
            check=split_user_policy,
            name="admission",
            flags=GATEWAY,
        ),
    ] = None


def _period(text: str) -> None:
    if parse_duration_ns(text) < NS_PER_S:
        raise InputError(f"{text!r} is too short. Use 1s or more.")


class Scaling(Struct, frozen=True, kw_only=True):
    """Times count from 0 on the trace's clock. The fleet's replica counts are those that it starts with."""

    by: Annotated[
        str | None,
        about("TIME", "Have `plan` size the fleet anew for each period of this length.", check=positive_duration),
    ] = None
    schedule: Annotated[
        str | None, about("ORDERS", "Resize the last pool at set times: 1h=4,2h=2.", check=parse_schedule)
    ] = None
    prefill_schedule: Annotated[
        str | None, about("ORDERS", "--schedule of the prefill pool.", check=parse_schedule)
    ] = None
    autoscale: Annotated[
        str | None,
        about(
            "METRIC=N",
            "Track a target for each replica: queue=4, concurrency=40 or kv-use=0.6.",
            check=parse_scaling_target,
        ),
    ] = None
    prefill_autoscale: Annotated[
        str | None, about("METRIC=N", "--autoscale of the prefill pool, where it differs.", check=parse_scaling_target)
    ] = None
    autoscale_period: Annotated[str, about("TIME", "How often the autoscaler looks.", check=_period)] = "15s"
    cooldown: Annotated[
        str, about("TIME", "How long the need must stay low before it shrinks a pool.", check=parse_duration_ns)
    ] = "5m"
    min_replicas: Annotated[int, about("N", "The fewest that it keeps in a pool.", check=REPLICAS)] = 1
    max_replicas: Annotated[
        int | None, about("N", "The most. Default: 64, or four times the first count if more.", check=REPLICAS)
    ] = None
    cold_start: Annotated[str, about("TIME", "From ordering a replica until it serves.", check=parse_duration_ns)] = (
        "3m"
    )
    fail: Annotated[
        tuple[str, ...],
        about(
            "WHEN",
            "A replica dies: 10m, or 10m:2 or 10m:prefill:2 to say which. Repeatable.",
            check=each(parse_failure),
        ),
    ] = ()
    replace_failed: Annotated[bool, about("", "Order a new replica at once for each that dies.")] = False


_TOKEN_PRICE = between(0, 10**6)


class Cost(Struct, frozen=True, kw_only=True):
    """Flags override the price file."""

    prices: Annotated[str | None, about("FILE", "Your GPU types, rates, quotas and node sizes, in TOML.")] = None
    region: Annotated[str | None, about("NAME", "A region of that file. Default: `plan` tries each.")] = None
    reserved_price: Annotated[
        float | None, about("USD", "Price of one reserved GPU for an hour, used or not.", check=between(1e-4, 10**6))
    ] = None
    gpus_per_node: Annotated[
        int | None, about("N", "GPUs in a node. Default: the price file's, or 8.", check=between(1, 1_024))
    ] = None
    whole_nodes: Annotated[bool, about("", "Pay for whole nodes.")] = False
    api_prompt_price: Annotated[
        float | None, about("USD", "A hosted API's price for a million prompt tokens.", check=_TOKEN_PRICE)
    ] = None
    api_output_price: Annotated[
        float | None,
        about("USD", "And for a million output tokens. `plan` shows the break-even load.", check=_TOKEN_PRICE),
    ] = None


class Slo(Struct, frozen=True, kw_only=True):
    """The latency target."""

    limits: Annotated[
        tuple[str, ...],
        about(
            "LIMIT",
            "A limit such as 'ttft.p99<=500ms' or 'interactive:e2e.mean<=2s', on ttft, tpot, itl, e2e or session. "
            "Repeatable.",
            check=each(parse_limit),
            name="slo",
        ),
    ] = ()
    window: Annotated[
        str | None,
        about(
            "TIME",
            "Hold the limits in every window of this length.",
            check=positive_duration,
            name="slo_window",
        ),
    ] = None
    min_headroom: Annotated[
        float, about("X", "Hold the limits at this multiple of the load too.", check=between(1, 100))
    ] = 1.0
    max_rejected: Annotated[
        float | None,
        about("F", "Allow this share to go unserved, and hold the limits for the rest.", check=between(0, 1)),
    ] = None
    spare: Annotated[
        int, about("N", "Hold the limits with this many replicas of any one pool gone.", check=between(0, 1_000))
    ] = 0


FORMAT = 1


class Scenario(Struct, frozen=True, kw_only=True):
    """A whole question. `prefill_server` and `decode_server` override `server` for one pool."""

    workload: Workload = Workload()
    hardware: Hardware = Hardware()
    fleet: Fleet = Fleet()
    server: Server = Server()
    prefill_server: Server = Server()
    decode_server: Server = Server()
    admission: Admission = Admission()
    scaling: Scaling = Scaling()
    cost: Cost = Cost()
    slo: Slo = Slo()
