from dataclasses import replace

import numpy as np
import torch


def test_cached_prediction_is_recomputed_only_when_the_weights_change(target, ct_data):
    def check_task(task):
        network = task.source_network()
        case = task.cases[0]
        forward_calls = []
        network.register_forward_hook(lambda *_: forward_calls.append(1))
        ensemble_prediction = task.get_prediction_cache([network, network]).get_raw_prediction(case)
        assert forward_calls and ensemble_prediction.any()
        forward_calls.clear()
        np.testing.assert_array_equal(task.get_prediction_cache(network).get_raw_prediction(case), ensemble_prediction)
        replace(task, cases=[case]).labelled_by(network, "Pseudo-labeling")
        chained_task = task.replace_source_network(network, "first").replace_source_network(network, "second")
        chained_task.get_prediction_cache(network).get_raw_prediction(case)
        assert not forward_calls
        with torch.no_grad():
            network.classifier.bias[0] = 1000
        assert not task.get_prediction_cache(network).get_raw_prediction(case).any()
        return task.source_network()

    target.adapt(ct_data, method=check_task)
