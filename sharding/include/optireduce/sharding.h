#pragma once

// ZeRO-1, FSDP and activation checkpointing for libtorch. The manual is docs/sharding.md.

#include "optireduce/sharding/activations.h"
#include "optireduce/sharding/checkpoint.h"
#include "optireduce/sharding/deepspeed.h"
#include "optireduce/sharding/fsdp.h"
#include "optireduce/sharding/gpu.h"
#include "optireduce/sharding/group.h"
#include "optireduce/sharding/loss_scaler.h"
#include "optireduce/sharding/make_optimizer.h"
#include "optireduce/sharding/options.h"
#include "optireduce/sharding/state.h"
#include "optireduce/sharding/zero.h"
