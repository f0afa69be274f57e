"""The engines' private names that the plugins rely on. After an upgrade, this says which moved."""

import operator

import pytest
from torch.distributed.fsdp import _runtime_utils

from anyshard.testing import run_ranks
from anyshard.testing.conformance.twin import Twin

# By backend: the path from the engine to an object, and the names that it must have.
PRIVATE = {
    "ddp": {
        "": "_run_ddp_forward require_forward_param_sync",
        "reducer": "_rebuild_buckets prepare_for_forward prepare_for_backward "
        "_remove_autograd_hooks _autograd_hook",
    },
    "fsdp1": {
        "": "_is_root _sync_gradients _gradient_predivide_factor _gradient_postdivide_factor "
        "_pre_unshard_stream _unshard_stream _device_handle",
        "_handle": "_use_orig_params _offload_params _reduce_dtype _skipped_use_sharded_views "
        "needs_unshard _use_sharded_views _use_sharded_grad_views _use_sharded_flat_param "
        "prepare_gradient_for_optim _skip_writeback_check _fully_sharded_module "
        "_needs_pre_backward_unshard _training_state",
        "_handle.flat_param": "_param_infos _shared_param_infos _shard_param_infos _shapes _params "
        "_tensors _local_shard _post_backward_called _is_grad_none_mask _unpadded_unsharded_size",
    },
    "zero2": {
        "deepspeed.optimizer": "bit16_groups single_partition_of_fp32_groups params_in_partition "
        "parallel_partitioned_bit16_groups averaged_gradients all_grad_tensors _grad_acc_hooks "
        "use_grad_accum_attribute setup_buckets reduce_ready_partitions_and_remove_grads "
        "independent_gradient_partition_epilogue _release_preflattened_grad_buffers "
        "update_lp_params _wait_for_offload_copies",
    },
    "zero3": {
        "deepspeed.optimizer": "fp16_groups fp32_partitioned_groups_flat grad_position "
        "fp16_partitioned_groups_flat averaged_gradients sub_group_to_group_id _grad_acc_hooks "
        "grad_partitions_flat_buffer lp_param_buffers lp_param_buffer",
        "deepspeed.optimizer.parameter_offload": "_register_deepspeed_module",
        "deepspeed.optimizer.parameter_offload.param_coordinator": "reset_step trace_prologue "
        "is_record_trace is_complete_trace record_module fetch_sub_module release_sub_module "
        "wait_for_external_allgather_dependencies",
    },
}


def missing(backend):
    twin = Twin(backend)
    engine = twin.model._anyshard_engine
    if backend == "fsdp2":
        from anyshard_fsdp2.internals import _groups

        group = _groups(engine)[0]
        parts = [
            (
                engine._get_fsdp_state(),
                "_is_root _lazy_init _register_root_post_backward_final_callback _comm_ctx "
                "_root_post_backward_final_callback _training_state",
            ),
            (engine._get_fsdp_state()._state_ctx, "all_states iter_forward_root"),
            (group, "post_backward reduce_grads all_reduce_grads _to_sharded wait_for_unshard"),
            (group, "_all_gather_result _module_to_pre_save_state_dict_hook_handle"),
            (type(group), "_register_post_backward_hook finalize_backward"),
            (group.fsdp_params[0], "_post_load_hook_handle"),
            (type(group.fsdp_params[0]), "reset_sharded_param"),
            (group.comm_ctx, "all_gather_copy_in_stream all_gather_stream"),
            (group.fsdp_params[0], "sharded_param unsharded_accumulated_grad mp_policy"),
        ]
    else:
        parts = [
            (operator.attrgetter(path)(engine) if path else engine, names)
            for path, names in PRIVATE[backend].items()
        ]
    if backend == "fsdp1":
        parts.append((_runtime_utils, "_lazy_init _reshard _get_reduce_scatter_tensors"))
        parts.append((type(engine._handle), "_use_unsharded_views"))
        parts.append((_runtime_utils, "_pre_forward _pre_forward_unshard"))
        parts.append((_runtime_utils, "_post_forward _post_forward_reshard"))
        parts.append((_runtime_utils, "_post_backward_hook _catch_all_reshard"))
    return [
        f"{type(part).__name__}.{name}"
        for part, names in parts
        for name in names.split()
        if not hasattr(part, name)
    ]


@pytest.mark.parametrize("backend", [*PRIVATE, "fsdp2"])
def test_none_has_moved(backend):
    assert run_ranks(missing, 2, backend)[0] == []
