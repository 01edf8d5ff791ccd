// All of the client but the generated stubs, which are slow to compile and are in bellwire/connection.h.
#pragma once

#include "bellwire/agents.h"
#include "bellwire/client.h"
#include "bellwire/error.h"
#include "bellwire/options.h"
#include "bellwire/spaces.h"
#include "bellwire/tensor.h"
