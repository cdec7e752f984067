"""Every setting, declared once. Each section of a scenario is a class here, and `Scenario` at the end joins them.

A setting that is None was left open: `plan` searches it, or it takes a default that depends on other settings.
The `flags` of a setting are those of vLLM, SGLang and TensorRT-LLM, in that order.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import force_setattr

from fleetfit.errors import MAX_BLOCK_SIZE, MAX_RATE, MAX_REPLICAS, MAX_REQUEST_TOKENS, MAX_REQUESTS
from fleetfit.scenario import parsing
from fleetfit.scenario.declaration import Flag, NoFlag, Role, Section, ServedSection, between, setting
from fleetfit.scenario.objects import policy_name, trace_name
from fleetfit.units import parse_duration_ns

# The version of stored scenarios and results.
FORMAT = 1

# `replay` takes these where they are left open.
DEFAULT_GPU = "h100"
DEFAULT_ENGINE = "vllm"
DEFAULT_ROUTER = "least-loaded"

# The settings of `Hardware` whose product is the GPUs of a replica.
PARALLEL_SIZES = ("tp", "dp", "pp")

MAX_SYSTEM_PROMPTS = 1_000_000
THINK_TIME_REMEDY = "Add the pause between requests, such as --think-time 10s..60s, or --think-time 0s for none."
NO_THINKING_NOTE = "The users have no think time, which is taken as 0s: they never pause. Give --think-time if they do."

_SCHEDULERS = (*parsing.SCHEDULERS, *parsing.EXAMPLE_SCHEDULERS)
_REPLICAS = between(1, MAX_REPLICAS)
_TOKENS = between(1, 10**12)
_FACTOR = between(0.001, 10_000)

# These declare the kinds of setting that recur.
_number = partial(setting, "N")
_share = partial(setting, "F", check=between(0, 1))
_dollars = partial(setting, "USD", check=between(1e-4, 10**6))
_token_price = partial(setting, "USD", check=between(0, 10**6))
_choice = partial(setting, "")
_switch = partial(setting, "", default=False)
_duration = partial(setting, "TIME", check=parsing.check_positive_duration)
_duration_or_zero = partial(setting, "TIME", check=parse_duration_ns)
_comma_list = partial(setting, has_commas=True)
_lengths = partial(_comma_list, "LENGTHS", check=parsing.parse_lengths)
_policy = partial(setting, translate=policy_name, is_path="if-a-user-policy")


def _repeatable(metavar: str, description: str, parse: Callable[[str], object], name: str = "") -> Any:
    return setting(metavar, description, lambda texts: list(map(parse, texts)), default=(), name=name)


class TraceReading(Section, frozen=True, kw_only=True):
    """The part of a workload that decides what is read. Two workloads that agree on it share one trace."""

    # Several paths are joined by `PATH_SEPARATOR`.
    trace: str | None = setting(
        "TRACE",
        "A log in CSV, JSON, Parquet or xlsx, or metrics: files, a folder, - for standard input, or Prometheus's URL.",
        translate=trace_name,
        has_commas=True,
        is_path="always",
    )
    count: int | None = _number("Stop after this many requests.", between(1, MAX_REQUESTS))
    duration: str | None = _duration("Stop arrivals after this long.")

    column: tuple[str, ...] = _repeatable(
        "FIELD=COLUMN",
        "Where a field is, as in prompt_tokens=usage.input. A+B adds columns; FIELD= ignores one. Repeatable.",
        parsing.parse_column,
    )
    time_unit: Literal["s", "ms", "us", "ns", "m", "h", "d"] | None = setting(
        "UNIT", "The unit of arrival times that are numbers."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = setting("ORDER", "How to read a date such as 01/02/2024.")
    time_zone: str | None = setting(
        "ZONE", "The zone of dates that state none, such as Europe/Berlin.", parsing.check_time_zone
    )
    decimal_mark: Literal["point", "comma"] | None = setting("MARK", "How to read a number such as 1,250 or 1.250.")
    encoding: str | None = setting(
        "NAME", "The text encoding, if not UTF-8, UTF-16 or Windows-1252.", parsing.check_encoding
    )
    sheet: str | None = setting("NAME", "The sheet of a workbook.")
    hash_block_tokens: int | None = _number(
        "The tokens that each of hash_ids stands for.", between(1, MAX_REQUEST_TOKENS)
    )
    skip_bad_rows: bool = _switch("Count rows that cannot be read, and go on.")
    row_per_request: bool = _switch("Take each row as one request, though the table looks like one of rates or totals.")
    plain_text: bool = _switch(
        "Take requests with images, audio, video or LoRA adapters as plain text on the base model."
    )

    filter: tuple[str, ...] = _repeatable(
        "COLUMN=VALUE",
        "Keep the rows with this model, tenant or value of any column; != drops them. Repeatable.",
        parsing.parse_filter,
    )
    all_models: bool = _switch("Replay the requests of every model in the log as one workload.")
    since: str | None = setting(
        "TIME", "Keep arrivals from this date and time, or this long after the first.", parsing.parse_moment
    )
    until: str | None = setting("TIME", "Keep arrivals before this, written the same way.", parsing.parse_moment)
    busiest: str | None = _duration("Keep the stretch of this length with most requests, as in 1h.")
    spread: str | None = _duration_or_zero(
        "Spread each arrival over this long; 0s for none. Default: the step that the log's times are rounded to."
    )
    arrival_rate: float | None = setting(
        "R", "Poisson arrivals per second, for a file that has only lengths.", between(1e-4, MAX_RATE)
    )
    arrival_seed: int = _number("Seed of --spread, --arrival-rate and metrics.", between(0, 2**63 - 1), default=0)


# These settings mean nothing without a file.
FILE_SETTINGS = tuple(name for name in TraceReading.__struct_fields__ if name not in ("trace", "count", "duration"))
# These also apply to a table of measurements.
TABLE_SETTINGS: tuple[str, ...] = ("time_unit", "date_order", "time_zone", "decimal_mark", "encoding", "sheet")
TABLE_SETTINGS += ("row_per_request", "plain_text")
# And these to metrics that are read as a measurement.
METRICS_SETTINGS = ("since", "until", "busiest")


class RequestClass(Section, frozen=True, kw_only=True):
    """One named kind of synthetic request."""

    share: float = setting("W", "Weight among the classes.", between(0, 10**9), default=1.0)
    prompt_tokens: str | None = _lengths("Prompt lengths. Default: the workload's.")
    output_tokens: str | None = _lengths("Output lengths. Default: the workload's.")
    priority: int = _number("Smaller is more urgent.", between(-(10**9), 10**9), default=0)
    tenant: str | None = setting("NAME", "Who sends these requests.")
    turns: str | None = _comma_list(
        "LENGTHS",
        "Turns in a session, such as 3..8. --rate and --count then count sessions.",
        parsing.check_turns,
        is_synthetic=True,
    )
    think_time: str | None = setting(
        "TIME", "Time from a turn's end until the next: 5s or 2s..20s. --users needs it.", parsing.parse_think_time
    )
    fan_out: int | None = _number("Parallel calls in every second turn.", between(1, 100), is_synthetic=True)
    system_prompt_tokens: int | None = _number(
        "Shared tokens before every prompt.", between(0, MAX_REQUEST_TOKENS), is_synthetic=True
    )
    system_prompts: int | None = _number(
        "How many different system prompts there are. Default: 1.", between(1, MAX_SYSTEM_PROMPTS), is_synthetic=True
    )
    distinct_prompts: int | None = _number(
        "How many different prompts follow each system prompt. They repeat whole, in turn. Default: each is new.",
        between(1, MAX_SYSTEM_PROMPTS),
        is_synthetic=True,
    )


# A workload shares some settings with its classes.
_OF_A_CLASS: dict[str, Any] = RequestClass.declared


class Workload(TraceReading, frozen=True, kw_only=True):
    """The traffic: a recorded trace, or a synthetic one."""

    rate: float | None = setting(
        "R", "Requests per second. Alone, it asks for the steady state.", between(1e-4, MAX_RATE), is_synthetic=True
    )
    hourly_rates: str | None = _comma_list(
        "RATES",
        "Requests per second in each hour, such as 2,1.5,8. --rate then sets their mean.",
        parsing.parse_hourly_rates,
        is_synthetic=True,
    )
    daily_users: int | None = _number(
        "People who use the service in a day. The rate is then their peak hour's.",
        between(1, 10**10),
        is_synthetic=True,
    )
    requests_per_user: float | None = _number(
        "Requests that each of them sends in a day. Each call of an agent counts.",
        between(1e-3, 10**6),
        is_synthetic=True,
    )
    peak_hour_share: float = setting(
        "F",
        "Share of a day's requests that come in its busiest hour: 0.1 or 10%.",
        between(0.04, 1),
        default=0.1,
        translate=parsing.from_percent,
        is_synthetic=True,
    )
    preset: Literal["chat", "rag", "coding-agent"] | None = _choice(
        "Lengths and sessions as in a public trace of this kind. Other settings override them.", is_synthetic=True
    )
    arrival: Literal["poisson", "constant", "gamma"] = _choice(
        "How the gaps between arrivals are drawn.", default="poisson", is_synthetic=True
    )
    burstiness: float | None = setting(
        "SHAPE",
        "Shape of gamma gaps, as in `vllm bench serve`: 1 is Poisson, less is burstier. Default: 0.25.",
        between(0.001, 10**6),
        is_synthetic=True,
    )
    concurrency: int | None = _number(
        "Clients that each send again at once. With a trace or a rate: a limit on requests in flight.",
        between(1, 10**6),
    )
    prompt_tokens: str | None = _lengths(
        "Prompt lengths: 512, 100..500 or 512:0.9,2048:0.1. Default: 512.", is_synthetic=True
    )
    output_tokens: str | None = _lengths("Output lengths, written the same way. Default: 128.", is_synthetic=True)
    long_fraction: float | None = _share(
        "Share of the longest prompt length; the others keep their ratio.", is_synthetic=True
    )
    turns: str | None = _OF_A_CLASS["turns"]
    think_time: str | None = _OF_A_CLASS["think_time"]
    fan_out: int | None = _OF_A_CLASS["fan_out"]
    system_prompt_tokens: int | None = _OF_A_CLASS["system_prompt_tokens"]
    system_prompts: int | None = _OF_A_CLASS["system_prompts"]
    distinct_prompts: int | None = _OF_A_CLASS["distinct_prompts"]
    warm_cache: bool = _switch(
        "Serve each system prompt, or each distinct prompt, once before the run starts.", is_synthetic=True
    )
    users: int | None = _number(
        "Users who each run one session after another, in place of arrival times.", between(1, 10**6)
    )
    prefix_source: Literal["hashes", "cached-tokens", "sessions", "none"] | None = _choice(
        "What says which prefixes are shared. Default: the first that the traffic has."
    )
    prefix_hit_rate: float | None = _share("Assume that this share of every prompt is cached.")
    timeout: str | None = _duration("Clients give up an attempt after this long.")
    retries: int = _number("Further attempts after a timeout or a rejection.", between(0, 20), default=0)
    retry_backoff: str = _duration("The wait before the first retry. It doubles.", default="1s")
    one_off: bool = _switch("The traffic is a batch that ends, and no sample of a lasting load. Only its limits count.")
    load_scale: float = setting("X", "Multiply the traffic, keeping its duration and shape.", _FACTOR, default=1.0)
    load_scale_window: str | None = _duration(
        "Move added copies within a window this wide, which smooths shorter bursts. Default: keep every burst."
    )
    time_scale: float = setting("X", "Compress time: 2 plays twice as fast.", _FACTOR, default=1.0)
    warmup: str | None = _duration_or_zero(
        "Leave out requests that arrive this early. Default: none, or a tenth of a steady-state run."
    )
    max_requests: int = _number(
        "Where a steady-state run stops sampling.", between(2_000, MAX_REQUESTS), default=5_000_000
    )
    seed: int = _number("Seed of every random draw.", between(0, 2**63 - 1), default=0)
    seeds: int = _number("Repeat with this many seeds, counting up from --seed.", between(1, 1_000), default=1)
    exact_shares: bool = _switch(
        "In a finite run, give each class exactly its share of the requests, in random order.", is_synthetic=True
    )
    classes: dict[str, RequestClass] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Daily users imply a rate. Hourly rates imply a mean rate and a duration, where those are not given."""
        if self.daily_users is not None:
            force_setattr(self, "rate", float(f"{self.peak_requests_per_s / self.calls_per_session:.6g}"))
        if self.hourly_rates is not None:
            rates = parsing.parse_hourly_rates(self.hourly_rates)
            force_setattr(self, "rate", self.rate or sum(rates) / len(rates))
            force_setattr(self, "duration", self.duration or (None if self.count else f"{len(rates)}h"))

    @property
    def peak_requests_per_s(self) -> float:
        """The rate of the daily users in their peak hour."""
        return (self.daily_users or 0) * (self.requests_per_user or 0) * self.peak_hour_share / 3_600

    @property
    def calls_per_session(self) -> float:
        """The mean for generated traffic. Every second turn fans out."""
        classes = [kind for kind in self.classes.values() if kind.share] or [RequestClass()]
        calls = (
            kind.share * part.share * (turns + turns // 2 * ((kind.fan_out or self.fan_out or 1) - 1)) / len(counts)
            for kind in classes
            for part in parsing.parse_lengths(kind.turns or self.turns or "1")
            for counts in [range(part.low, part.high + 1)]
            for turns in counts
        )
        return math.fsum(calls) / math.fsum(kind.share for kind in classes)


class Hardware(ServedSection, frozen=True, kw_only=True):
    """What a step costs: a model on GPUs, or a formula."""

    model: str | None = setting(
        "MODEL",
        "A catalogue name, a config.json or its folder, or a Hugging Face id.",
        is_path="if-it-exists",
        flags=("--model", "--model-path", "MODEL"),
    )
    gpu: str | None = setting(
        "GPU", "GPU type, such as h100. `plan` takes a list, or tries all.", no_flag=NoFlag.FACT, is_path="if-it-exists"
    )
    tp: int | None = _number(
        "Tensor parallelism: the GPUs that share each layer. A replica has tp x dp x pp GPUs.",
        between(1, 64),
        flags=("--tensor-parallel-size", "--tp-size", "--tp_size"),
    )
    dp: int | None = _number(
        "Data parallelism: ranks that each attend to their own requests, and share the experts.",
        between(1, 512),
        flags=("--data-parallel-size", "--attn-dp-size", "enable_attention_dp"),
    )
    pp: int | None = _number(
        "Pipeline parallelism: stages that each hold some of the layers.",
        between(1, 64),
        flags=("--pipeline-parallel-size", "--pp-size", "--pp_size"),
    )
    quantization: str | None = setting(
        "KIND",
        "Weight format: bf16, fp8, int8, int4 (awq, gptq), fp4 or mxfp4. Default: the model's.",
        flags=("--quantization", "--quantization", NoFlag.FACT),
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] | None = _choice(
        "Format of activations and unquantised weights, as in vLLM. The 16-bit ones cost the same.",
        flags=("--dtype", "--dtype", "dtype"),
    )
    kv_cache_dtype: Literal["auto", "fp8"] = _choice(
        "Format of the KV cache.",
        default="auto",
        flags=("--kv-cache-dtype", "--kv-cache-dtype", "kv_cache_config.dtype"),
    )
    enable_expert_parallel: bool | None = _choice(
        "Each GPU holds some experts whole, in place of a slice of each. Default: off.",
        flags=("--enable-expert-parallel", "--ep-size", "--ep_size"),
    )
    profile: str | None = setting(
        "FILE",
        "Step costs that `calibrate` fitted. It also fills the settings that it measured.",
        no_flag=NoFlag.FACT,
        is_path="always",
    )
    front_end: str | None = _duration_or_zero(
        "HTTP and tokenising before a request reaches the router; 0ms for times taken inside the engine. "
        "Default: an estimate that grows with the prompt, or none under --step-time.",
        no_flag=NoFlag.FACT,
    )
    gpu_price: float | None = _dollars("Price of one GPU for an hour. Default: an indicative one.", no_flag=NoFlag.FACT)
    step_time: str | None = _comma_list(
        "FORMULA",
        "An ideal server in place of model and GPU: 10ms, or a sum of base, prefill_base, decode_base, "
        "prefill_token, decode_token and context_token, as in prefill_token=0.08ms,decode_base=0.1ms.",
        parsing.parse_step_time,
        no_flag=NoFlag.FACT,
    )
    kv_bytes_per_token: int | None = _number(
        "KV bytes per token, for links under --step-time. Default: the model's.", between(1, 10**8), no_flag=NoFlag.FACT
    )


def _of_pool(role: Role, name: str) -> Any:
    """Declares a setting that overrides this one of `Hardware` for the pool of this role."""
    description = f"--{name.replace('_', '-')} of the {role} pool."
    return Hardware.declared[name]._replace(description=description, flags=(), pool=role, overrides=f"hardware.{name}")


class FleetSettings(Section, frozen=True, kw_only=True):
    """How many replicas there are, and how requests reach them."""

    replicas: int | None = _number("Replicas that both prefill and decode.", _REPLICAS)
    prefill: int | None = setting(
        "P", "Replicas in the prefill pool.", _REPLICAS, pool="prefill", overrides="fleet.replicas"
    )
    decode: int | None = setting(
        "D", "Replicas in the decode pool.", _REPLICAS, pool="decode", overrides="fleet.replicas"
    )
    prefill_tp: int | None = _of_pool("prefill", "tp")
    decode_tp: int | None = _of_pool("decode", "tp")
    prefill_dp: int | None = _of_pool("prefill", "dp")
    decode_dp: int | None = _of_pool("decode", "dp")
    prefill_pp: int | None = _of_pool("prefill", "pp")
    decode_pp: int | None = _of_pool("decode", "pp")
    prefill_expert_parallel: bool | None = _of_pool("prefill", "enable_expert_parallel")
    decode_expert_parallel: bool | None = _of_pool("decode", "enable_expert_parallel")
    prefill_gpu: str | None = _of_pool("prefill", "gpu")
    decode_gpu: str | None = _of_pool("decode", "gpu")
    layout: Literal["colocated", "split"] | None = _choice("Keep to one layout; split is disaggregated.")
    router: str | None = _policy(
        "NAME",
        f"How a pool picks a replica: {', '.join(parsing.ROUTERS)} or FILE.py:CLASS. "
        "Default: least-loaded; with shared prefixes, `plan` tries kv-aware too.",
        parsing.one_of_or_own(parsing.ROUTERS),
    )
    decode_router: str | None = _policy(
        "NAME",
        "--router of the decode pool.",
        parsing.one_of_or_own(parsing.ROUTERS),
        pool="decode",
        overrides="fleet.router",
    )
    router_refresh: str | None = _duration("Routers see loads only this often. Default: 50ms for llm-d's, else always.")
    kv_overlap_weight: float = setting(
        "X", "How much kv-aware routing minds prefill work.", between(0, 100), default=1.0
    )
    llm_d_weights: str = _comma_list(
        "P,Q,M",
        "Weights of prefix, queue and memory under llm-d routing.",
        parsing.parse_score_weights,
        default="3,2,2",
    )
    kv_transfer: str | None = setting(
        "LINK",
        "Each replica's or rank's link for KV from prefill to decode: 50ms, 64GB/s or 2ms+64GB/s; or each GPU's, as "
        "50GB/s/GPU. Default: each GPU's network port; instant under --step-time.",
        parsing.parse_link,
    )
    sample_above: int = _number(
        "With more requests, `plan` searches on a sample and confirms on them all.",
        between(1_000, MAX_REQUESTS),
        default=500_000,
    )
    gpus: int | None = _number(
        "Have `plan` find the layout of at most this many GPUs that carries the most traffic.", _REPLICAS
    )
    max_gpus: int = _number("The largest fleet that `plan` tries.", _REPLICAS, default=4_096)


class Server(ServedSection, frozen=True, kw_only=True):
    """Settings of each replica, under vLLM's names. What is left open takes the default of --engine."""

    engine: str | None = setting(
        "NAME",
        "The server: vllm-X.Y for any release from 0.9, vllm for the newest, sglang or trtllm.",
        no_flag=NoFlag.FACT,
    )
    scheduler: str | None = _policy(
        "NAME",
        f"The order of service: {', '.join(_SCHEDULERS)} or FILE.py:CLASS. Default: fcfs.",
        parsing.one_of_or_own(_SCHEDULERS),
        flags=(Flag("--scheduling-policy", since="0.9.2"), "--enable-priority-scheduling", NoFlag.FIXED),
    )
    max_num_seqs: int | None = _number(
        "The most requests per step, on each rank.",
        between(1, 10**9),
        flags=("--max-num-seqs", "--max-running-requests", "--max_batch_size"),
    )
    max_num_batched_tokens: int | None = _number(
        "The most tokens per step, on each rank.",
        _TOKENS,
        flags=("--max-num-batched-tokens", "--chunked-prefill-size", "--max_num_tokens"),
    )
    max_model_len: int | None = _number(
        "Prompt plus output tokens. Default: the model's limit, or what memory holds.",
        _TOKENS,
        flags=("--max-model-len", "--context-length", "--max_seq_len"),
    )
    block_size: int | None = _number(
        "Tokens in a KV block.",
        between(1, MAX_BLOCK_SIZE),
        flags=("--block-size", "--page-size", "kv_cache_config.tokens_per_block"),
    )
    gpu_memory_utilization: float | None = setting(
        "F",
        "Share of GPU memory that the server takes. Under trtllm, the share of free memory that the cache takes.",
        between(0.01, 1),
        flags=("--gpu-memory-utilization", "--mem-fraction-static", "kv_cache_config.free_gpu_memory_fraction"),
    )
    kv_tokens: int | None = _number(
        "Usable KV tokens per replica, or per rank under --dp, as in the server's start-up log.",
        _TOKENS,
        flags=("--kv-cache-memory-bytes", "--max-total-tokens", "kv_cache_config.max_tokens"),
    )
    enable_chunked_prefill: bool | None = _choice(
        "Split prompts across steps. Default: on.",
        flags=(Flag("--enable-chunked-prefill", since="0.11.1"), "--chunked-prefill-size", "enable_chunked_prefill"),
    )
    enable_prefix_caching: bool | None = _choice(
        "Reuse the KV of shared prefixes, and of preempted requests. Default: on.",
        flags=(
            "--enable-prefix-caching",
            Flag("--disable-radix-cache", means=False),
            "kv_cache_config.enable_block_reuse",
        ),
    )
    kv_offloading_size: str | None = setting(
        "SIZE",
        "A second prefix cache in host memory, for each replica. Its ranks have equal parts.",
        parsing.parse_swap_space,
        flags=(Flag("--kv-offloading-size", since="0.14"), "--hicache-size", "kv_cache_config.host_cache_size"),
    )
    async_scheduling: bool | None = _choice(
        "Plan each step while the one before it runs.",
        flags=(
            Flag("--async-scheduling", since="0.10"),
            Flag("--disable-overlap-schedule", means=False),
            Flag("disable_overlap_scheduler", means=False),
        ),
    )
    scheduler_reserve_full_isl: bool | None = _choice(
        "Admit a request only if its whole prompt fits in free memory.",
        flags=(Flag("--scheduler-reserve-full-isl", since="0.19"), NoFlag.FIXED, NoFlag.FIXED),
    )
    separate_first_token: bool | None = _choice(
        "The first token takes a decode step of its own, as it does on a decode pool.", no_flag=NoFlag.RESEARCH
    )
    prefill_first: bool | None = _choice(
        "Decoding waits while there is a prompt to prefill, as in SGLang.",
        flags=(NoFlag.RESEARCH, Flag("--enable-mixed-chunk", means=False), NoFlag.RESEARCH),
    )
    reserved_output_tokens: int | None = _number(
        "Output tokens of each running request that admission allows for, as in SGLang.",
        between(0, 10**6),
        flags=(NoFlag.RESEARCH, "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION", NoFlag.RESEARCH),
    )
    attention_dp_timeout_iters: int | None = setting(
        "STEPS",
        "Under trtllm, a colocated replica's ranks wait this long to prefill together. 0 turns it off. Default: 60.",
        between(0, 10**6),
        flags=(NoFlag.FIXED, NoFlag.FIXED, "attention_dp_config.timeout_iters"),
    )
    draft_tokens: int | None = setting(
        "K",
        "Speculate this many tokens per step.",
        between(0, 64),
        flags=("--speculative-config", "--speculative-num-steps", "speculative_config.max_draft_len"),
    )
    draft_acceptance: float | None = _share(
        "The chance that a draft is accepted, if those before it were. With MTP: 0.85 for one draft, 0.67 for more.",
        no_flag=NoFlag.FACT,
    )
    draft_cost: float | None = _share(
        "The time of a draft token, over that of a lone decode step. Default: from the MTP layers, or else 0.05.",
        no_flag=NoFlag.FACT,
    )
    draft_model: str | None = setting(
        "MODEL",
        "The drafter in the launch command. Default: the model's own MTP layers, if it has any.",
        is_path="if-it-exists",
        flags=("--speculative-config", "--speculative-draft-model-path", "speculative_config.speculative_model"),
    )
    draft_method: Literal["mtp", "eagle3", "eagle", "draft_model"] | None = _choice(
        "The kind of drafter. Default: eagle3 or eagle if its name says so.",
        flags=("--speculative-config", "--speculative-algorithm", "speculative_config.decoding_type"),
    )
    quantum: int | None = setting(
        "STEPS", "A turn under round-robin. Default: 1.", between(1, 10**9), no_flag=NoFlag.RESEARCH
    )
    mlfq_quanta: str | None = _comma_list(
        "STEPS", "A turn at each level of mlfq. Default: 10,50,inf.", parsing.parse_quanta, no_flag=NoFlag.RESEARCH
    )
    mlfq_skip_join: bool | None = _choice(
        "Enter mlfq at the first level whose turn covers the prefill. Default: off.", no_flag=NoFlag.RESEARCH
    )
    mlfq_boost: str | None = _duration(
        "Return a request to the top level once it has waited this long.", no_flag=NoFlag.RESEARCH
    )
    preemption_mode: Literal["recompute", "swap", "fixed-delay"] | None = _choice(
        "What becomes of an evicted request's KV. Default: recompute.", no_flag=NoFlag.RESEARCH
    )
    swap_space: str | None = setting(
        "SIZE",
        "Host memory for swapping, for each GPU. Default: 64GiB.",
        parsing.parse_swap_space,
        no_flag=NoFlag.RESEARCH,
    )
    swap_link: str | None = setting(
        "LINK",
        "Each GPU's link to the host: pcie4, pcie5 or 25GB/s. Default: the GPU's.",
        parsing.parse_host_link,
        no_flag=NoFlag.FACT,
    )
    swap_watermark: float | None = setting(
        "F",
        "Page out paused requests while more than this share of memory is in use. Default: 0.9.",
        between(0.01, 1),
        no_flag=NoFlag.RESEARCH,
    )
    swap_delay: str | None = _duration("How long a request is away under fixed-delay.", no_flag=NoFlag.RESEARCH)


class Admission(ServedSection, frozen=True, kw_only=True):
    """The gateway before the router. With nothing set, it lets every request in."""

    max_num_queued_reqs: int | None = _number(
        "Reject past this many requests per replica, waiting or running.",
        between(1, 10**9),
        flags=(Flag("--max-num-queued-reqs", since="0.29"), NoFlag.GATEWAY, NoFlag.GATEWAY),
    )
    max_num_queued_tokens: int | None = _number(
        "Reject past this many prompt tokens per replica that have no reply yet.",
        _TOKENS,
        flags=(Flag("--max-num-queued-tokens", since="0.29"), NoFlag.GATEWAY, NoFlag.GATEWAY),
    )
    admit_ttft: str | None = _duration("Reject a request whose predicted TTFT is longer.", no_flag=NoFlag.GATEWAY)
    shed_share: float | None = setting(
        "F", "Each step of priority past 0 meets this share of those limits.", between(0.01, 1), no_flag=NoFlag.GATEWAY
    )
    tenant_rate: float | None = setting(
        "R", "Tokens per second that a tenant of weight 1 may use.", between(0.001, 10**9), no_flag=NoFlag.GATEWAY
    )
    tenant_burst: str = _duration("How much of that rate a tenant may save up.", default="10s", no_flag=NoFlag.GATEWAY)
    tenant_weights: str | None = _comma_list(
        "WEIGHTS",
        "For --tenant-rate and the fair scheduler: gold=3,free=1. Default: 1 each.",
        parsing.parse_tenant_weights,
        no_flag=NoFlag.GATEWAY,
    )
    policy: str | None = _policy(
        "FILE.py:CLASS",
        "An admission policy of your own.",
        parsing.one_of_or_own(()),
        name="admission",
        no_flag=NoFlag.GATEWAY,
    )


class Scaling(Section, frozen=True, kw_only=True):
    """How replicas come and go, from the counts in `FleetSettings`. Times count from 0 on the trace's clock."""

    by: str | None = _duration("Have `plan` size the fleet anew for each period of this length.")
    schedule: str | None = _comma_list(
        "ORDERS", "Resize the colocated or decode pool at set times: 1h=4,2h=2.", parsing.parse_schedule
    )
    prefill_schedule: str | None = _comma_list("ORDERS", "--schedule of the prefill pool.", parsing.parse_schedule)
    autoscale: str | None = setting(
        "METRIC=N",
        "Track a target for each replica: queue=4, concurrency=40 or kv-use=0.6.",
        parsing.parse_scaling_target,
    )
    prefill_autoscale: str | None = setting(
        "METRIC=N", "--autoscale of the prefill pool, where it differs.", parsing.parse_scaling_target
    )
    autoscale_period: str = setting(
        "TIME", "How often the autoscaler looks.", parsing.check_autoscale_period, default="15s"
    )
    cooldown: str = _duration_or_zero("How long the need must stay low before it shrinks a pool.", default="5m")
    min_replicas: int = _number("The fewest that it keeps in a pool.", _REPLICAS, default=1)
    max_replicas: int | None = _number("The most. Default: 64, or four times the first count if more.", _REPLICAS)
    cold_start: str = _duration_or_zero("From ordering a replica until it serves.", default="3m")
    fail: tuple[str, ...] = _repeatable(
        "WHEN", "A replica dies: 10m, or 10m:2 or 10m:prefill:2 to say which. Repeatable.", parsing.parse_failure
    )
    replace_failed: bool = _switch("Order a new replica at once for each that dies.")


class Cost(Section, frozen=True, kw_only=True):
    """What GPUs cost, and what they are compared with. These settings override the price file."""

    prices: str | None = setting("FILE", "Your GPU types, rates, quotas and node sizes, in TOML.", is_path="always")
    region: str | None = setting("NAME", "A region of that file. Default: `plan` tries each.")
    reserved_price: float | None = _dollars("Price of one reserved GPU for an hour, used or not.")
    gpus_per_node: int | None = _number(
        "GPUs in one machine. Only those of the GPU's usual size are joined in a replica. "
        "Default: the price file's, or that size.",
        between(1, 1_024),
    )
    whole_nodes: bool = _switch("Pay for whole nodes.")
    api_prompt_price: float | None = _token_price("A hosted API's price for a million prompt tokens.")
    api_output_price: float | None = _token_price(
        "Its price for a million output tokens. `plan` shows the break-even load."
    )


class Slo(Section, frozen=True, kw_only=True):
    """The latency target."""

    limits: tuple[str, ...] = _repeatable(
        "LIMIT",
        "A limit such as 'ttft.p99<=500ms' or 'interactive:e2e.mean<=2s', on ttft, tpot, itl, e2e or session. "
        "Repeatable.",
        parsing.parse_limit,
        name="slo",
    )
    window: str | None = _duration("Hold the limits in every window of this length.", name="slo_window")
    min_headroom: float = setting(
        "X", "Hold the limits at this multiple of the load too.", between(1, 100), default=1.0
    )
    max_rejected: float | None = _share("Allow this share to go unserved, and hold the limits for the rest.")
    spare: int = _number("Hold the limits with this many replicas of any one pool gone.", between(0, 1_000), default=0)


class Scenario(Struct, frozen=True, kw_only=True):
    """A whole question. `prefill_server` and `decode_server` override `server` for one pool."""

    workload: Workload = Workload()
    hardware: Hardware = Hardware()
    fleet: FleetSettings = FleetSettings()
    server: Server = Server()
    prefill_server: Server = Server()
    decode_server: Server = Server()
    admission: Admission = Admission()
    scaling: Scaling = Scaling()
    cost: Cost = Cost()
    slo: Slo = Slo()
