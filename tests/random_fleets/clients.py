"""Concurrency, users, the front end, the gateway, timeouts and retries."""

from dataclasses import replace

from fleetfit.engine.spec import GatewaySpec, RetrySpec
from random_fleets.costs import random_link
from random_fleets.dice import TENANTS


def with_clients(dice, spec, has_calls):
    if dice.chance(0.3):
        spec = replace(spec, max_in_flight=dice.randint(1, 8), closed_loop=not has_calls and dice.chance(0.5))
    if has_calls and dice.chance(0.5):
        spec = replace(spec, users=dice.randint(1, 5), ramp_ns=dice.choice((0, dice.time_ns(dice.request_ticks))))
    if (spec.closed_loop or spec.users) and dice.chance(0.5):
        spec = replace(spec, send_until_ns=dice.time_ns(2 * dice.request_ticks))
    if dice.chance(0.3):
        spec = replace(spec, front_end=random_link(dice))
    if dice.feature(0.25):
        spec = replace(spec, gateway=random_gateway(dice))
    most_ticks = dice.choice((8, dice.request_ticks, 2 * dice.request_ticks, 6 * dice.request_ticks))
    timeout_ns = dice.time_ns(most_ticks) if dice.feature(0.25) else None
    if timeout_ns or spec.gateway:
        backoff_ns = dice.time_ns(dice.choice((1, 4, dice.request_ticks)))
        retry = RetrySpec(timeout_ns=timeout_ns, retries=dice.choice((0, 1, 2, 3)), backoff_ns=backoff_ns)
        spec = replace(spec, retry=retry)
    return spec


def random_gateway(dice):
    gateway = GatewaySpec()
    if dice.chance(0.4):
        gateway = replace(gateway, max_requests=dice.randint(1, 6))
    if dice.chance(0.3):
        gateway = replace(gateway, max_unanswered_tokens=dice.randint(1, 3 * dice.max_prompt_tokens))
    if dice.chance(0.45):
        max_ttft_ns = dice.time_ns(dice.choice((8, 2 * dice.request_ticks)), least_ticks=2)
        gateway = replace(gateway, max_ttft_ns=max_ttft_ns, prompt_token_ps=dice.token_ps(4))
    if dice.chance(0.4):
        gateway = replace(gateway, shares_thousandths=dice.choice(((1000, 500, 250), (1000, dice.randint(1, 999)))))
    if dice.chance(0.4):
        earn_token_ps = tuple(dice.token_ps(20) * dice.randint(1, 2) for _ in range(TENANTS))
        gateway = replace(gateway, earn_token_ps=earn_token_ps, burst_ns=dice.time_ns(3 * dice.longest_tokens))
    return gateway
