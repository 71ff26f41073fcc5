#!/bin/sh
# Prepares a namespace on the cluster in TEMPORAL_ADDRESS. It is safe to run again.
set -eu
namespace=${TEMPORAL_NAMESPACE:-default}

# A new server, a new namespace and a new attribute each take some seconds to be usable.
patiently() {
    tries=1
    until "$@"; do
        [ $((tries += 1)) -le 60 ] || exit 1
        sleep 2
    done
}

create() {
    # Temporal would delete a run three days after its end. `chainwright gc` deletes runs together with their values.
    temporal operator namespace describe --namespace "$namespace" >/dev/null 2>&1 ||
        temporal operator namespace create --namespace "$namespace" --retention 87600h
}

patiently create
for attribute in Chain:Keyword Status:Keyword WaitingFor:Keyword Labels:KeywordList; do
    name=Chainwright${attribute%:*}
    patiently temporal operator search-attribute create --namespace "$namespace" --name $name --type "${attribute#*:}"
    # A worker looks for the attributes only once.
    patiently temporal workflow count --namespace "$namespace" --query "$name = 'x'"
done
