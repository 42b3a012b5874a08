#!/bin/bash
# rxe.sh BUILD
#
# Runs SDP on the guest's own libraries and Soft-RoCE, where the Hello must use TCP's port space.
# shellcheck source=tests/interop/guest.sh
source "$(dirname "$0")/../interop/guest.sh"

make_lab
cp "$build/tests/sdp_streams" .
boot
in_guest ./sdp_streams 192.0.2.2 'carries_*' || fail "SDP does not work on rxe"
