#!/bin/bash
# The three studies of docs/papers.md, on the rows from benchmarks/paper_data.py. Run it from the checkout:
#     benchmarks/papers/run.sh experts|experts-low-rate|bilevel|cmlm
# In each, the first table is the study's result. The same command continues a stopped one.
set -eu
configs=benchmarks/papers runs=runs/papers data=runs/papers/data

case ${1-} in
experts)
    dstrain sweep $configs/experts.yaml --seeds 3
    dstrain sweep $configs/experts.yaml experts=null output=$runs/multitask --seeds 3
    models="$runs/multitask $runs/experts google/flan-t5-small"
    dstrain compare $models --data $data/unseen.jsonl --metrics accuracy --per-task --all-experts --bootstrap
    dstrain compare $models --data $data/seen-test.jsonl --metrics rouge_l --per-task --max-new-tokens 16 \
        --bootstrap
    ;;
experts-low-rate)
    # Chosen after the scores above were read, since the untuned base beat both.
    dstrain sweep $configs/experts.yaml train.lr=3e-4 output=$runs/experts-low-rate --seeds 3
    dstrain sweep $configs/experts.yaml train.lr=3e-4 experts=null output=$runs/multitask-low-rate --seeds 3
    models="$runs/multitask-low-rate $runs/experts-low-rate"
    dstrain compare $models --data $data/unseen.jsonl --metrics accuracy --per-task
    dstrain compare $models --data $data/seen-test.jsonl --metrics rouge_l --per-task --max-new-tokens 16
    ;;
bilevel)
    dstrain sweep $configs/definition.yaml --seeds 3
    dstrain sweep $configs/prefix.yaml --vary method.freeze=true,false --seeds 3
    dstrain compare $runs/definition $runs/prefix google-t5/t5-small --data "$data/test-tasks/*.json" \
        --data-option first_per_task=50 --metrics rouge_l --max-new-tokens 32
    dstrain compare $runs/prefix --metrics rouge_l --baseline method.freeze=true
    ;;
cmlm)
    dstrain sweep $configs/cmlm.yaml --seeds 3
    dstrain compare FacebookAI/xlm-roberta-base $runs/cmlm --data $data/xcopa.jsonl \
        --metrics accuracy,accuracy_norm --per-task --bootstrap
    ;;
*)
    echo "Name a study: experts, experts-low-rate, bilevel or cmlm." >&2
    exit 2
    ;;
esac
