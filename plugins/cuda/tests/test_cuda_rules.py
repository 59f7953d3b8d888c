"""The last rules of the cuda space. Programs are checked in the emulator."""

from metasched import testing


def test_a_block_that_no_rule_took_gets_threads(without_nvcc):
    workload = "einsum:ij->ji:i=37,j=50"
    testing.assert_conforms(
        workload, "cuda", applies="bind-threads", target="cuda:sm_80", samples=1
    )


def test_a_bound_block_is_declined():
    target = testing.target("cuda:sm_80")
    testing.assert_declines(
        "bind-threads", "matmul:m=64,n=64,k=64", "cuda", target=target, samples=1
    )
