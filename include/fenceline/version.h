// The one version number: of the libraries, the command, the packages and the wheel.
#pragma once

#define FENCELINE_VERSION "0.2.0"
