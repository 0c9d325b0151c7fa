from rankwise_operator.plan.affinity import Avoidance, avoid


def test_a_bar_narrows_each_of_the_users_own_terms():
    terms = [{"matchExpressions": ["zone a"]}, {"matchExpressions": ["zone b"]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    avoid({"affinity": {"nodeAffinity": required}}, Avoidance(("m",), ("m",)))
    other = [{"key": "metadata.name", "operator": "NotIn", "values": ["m"]}]
    assert terms == [{"matchExpressions": [f"zone {zone}"], "matchFields": other} for zone in "ab"]
